"""The XLA FFI handler around a loop: it shares the tasks out on XLA's own threads.

The structures follow version 0.3 of ``xla/ffi/api/c_api.h``, under ``jax.ffi.include_dir()``.
"""

import sys
from collections.abc import Sequence

import numpy as np

# A task of this many weights takes about as long as waking another thread.
_TASK = 1 << 14

HANDLER = """
%List = type {i64, ptr, i64, ptr, ptr}                   ; XLA_FFI_Args, XLA_FFI_Rets
%Frame = type {i64, ptr, ptr, ptr, i32, %List, %List}    ; ..., api, ctx, stage, args, rets
%Buffer = type {i64, ptr, i32, ptr}                      ; ..., dtype, data
%Extension = type {i64, i32, ptr, ptr}                   ; ..., type, next, metadata
%Version = type {i64, ptr, i32, i32}
%Metadata = type {i64, %Version, i32}
%Api = type {i64, ptr, %Version, ptr, [13 x ptr]}
%Job = type {i64, i64, i64, i64, ptr, ptr}               ; claimed, done, users, tasks, args, rets

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)

define internal ptr @data(ptr %buffers, i64 %i) noinline {
  %at = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %at
  %field = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %field
  ret ptr %data
}

; Calls the API's function number %which with {size, no extension, %a, %b, %c}. False on an error.
define internal i1 @api(ptr %api, i64 %which, i64 %size, ptr %a, ptr %b, ptr %c) noinline {
  %args = alloca {i64, ptr, ptr, ptr, ptr}
  %1 = insertvalue {i64, ptr, ptr, ptr, ptr} zeroinitializer, i64 %size, 0
  %2 = insertvalue {i64, ptr, ptr, ptr, ptr} %1, ptr %a, 2
  %3 = insertvalue {i64, ptr, ptr, ptr, ptr} %2, ptr %b, 3
  %4 = insertvalue {i64, ptr, ptr, ptr, ptr} %3, ptr %c, 4
  store {i64, ptr, ptr, ptr, ptr} %4, ptr %args
  %at = getelementptr %Api, ptr %api, i64 0, i32 4, i64 %which
  %function = load ptr, ptr %at
  %error = call ptr %function(ptr %args)
  %destroyed = icmp eq i64 %which, 2                     ; Error_Destroy returns nothing
  %none = icmp eq ptr %error, null
  %fine = select i1 %destroyed, i1 true, i1 %none
  br i1 %fine, label %done, label %failed
failed:
  call i1 @api(ptr %api, i64 2, i64 24, ptr %error, ptr null, ptr null)
  br label %done
done:
  ret i1 %fine
}

; Runs tasks until none is left. The buffers are touched only while a task is held.
define internal void @work(ptr %job) noinline {
entry:
  %fixed = getelementptr %Job, ptr %job, i64 0, i32 3
  %fields = load {i64, ptr, ptr}, ptr %fixed
  %tasks = extractvalue {i64, ptr, ptr} %fields, 0
  %args = extractvalue {i64, ptr, ptr} %fields, 1
  %rets = extractvalue {i64, ptr, ptr} %fields, 2
  %done = getelementptr %Job, ptr %job, i64 0, i32 1
  br label %claim
claim:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %held = icmp slt i64 %task, %tasks
  br i1 %held, label %run, label %out
run:
  %table = call ptr @data(ptr %args, i64 0)
  %at = getelementptr [4 x i64], ptr %table, i64 %task, i64 4
  %row = load [4 x i64], ptr %at
  %place = extractvalue [4 x i64] %row, 0
  %leaf = extractvalue [4 x i64] %row, 1
  %start = extractvalue [4 x i64] %row, 2
  %stop = extractvalue [4 x i64] %row, 3
  call void @stretch(ptr %args, ptr %rets, i64 %place, i64 %leaf, i64 %start, i64 %stop)
  atomicrmw add ptr %done, i64 1 release
  br label %claim
out:
  ret void
}

; A helper may start after the call has returned, so the job's last user frees it.
define internal void @leave(ptr %job) noinline {
  %users = getelementptr %Job, ptr %job, i64 0, i32 2
  %before = atomicrmw sub ptr %users, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %free, label %out
free:
  call void @free(ptr %job)
  br label %out
out:
  ret void
}

define internal void @help(ptr %job) {
  call void @work(ptr %job)
  call void @leave(ptr %job)
  ret void
}

; Faulting a new result in by 4 KiB pages takes several times as long as computing it.
define internal void @ask_for_huge_pages(ptr %rets, ptr %rows, i64 %count) noinline {
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %advise]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %advise, label %out
advise:
  %at = getelementptr [4 x i64], ptr %rows, i64 %i
  %row = load [2 x i64], ptr %at
  %result = extractvalue [2 x i64] %row, 0
  %bytes = extractvalue [2 x i64] %row, 1
  %data = call ptr @data(ptr %rets, i64 %result)
  %address = ptrtoint ptr %data to i64
  %page = and i64 %address, -4096
  %start = inttoptr i64 %page to ptr
  call i32 @madvise(ptr %start, i64 %bytes, i32 14)      ; MADV_HUGEPAGE
  %next = add i64 %i, 1
  br label %test
out:
  ret void
}

define ptr @handler(ptr %call) {
entry:
  %threads = alloca i64
  %local = alloca %Job
  %frame = load %Frame, ptr %call
  %extension = extractvalue %Frame %frame, 1
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %extended
extended:
  %type.at = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %type = load i32, ptr %type.at
  %asked = icmp eq i32 %type, 1
  br i1 %asked, label %describe, label %execute
describe:
  %metadata.at = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  store %Version {i64 24, ptr null, i32 0, i32 3}, ptr %version
  %traits = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store i32 0, ptr %traits
  ret ptr null
execute:
  %api = extractvalue %Frame %frame, 2
  %context = extractvalue %Frame %frame, 3
  %args = extractvalue %Frame %frame, 5, 4
  %rets = extractvalue %Frame %frame, 6, 4
  %table = call ptr @data(ptr %args, i64 0)
  %head = load [3 x i64], ptr %table
  %tasks = extractvalue [3 x i64] %head, 0
  %useful = extractvalue [3 x i64] %head, 1
  %fresh = extractvalue [3 x i64] %head, 2
  %fresh.rows = getelementptr [4 x i64], ptr %table, i64 %tasks, i64 4
  call void @ask_for_huge_pages(ptr %rets, ptr %fresh.rows, i64 %fresh)
  %heap = call ptr @malloc(i64 48)
  %shared = icmp ne ptr %heap, null                      ; else no helpers, and nothing to free
  %job = select i1 %shared, ptr %heap, ptr %local
  %job.1 = insertvalue %Job {i64 0, i64 0, i64 1, i64 0, ptr null, ptr null}, i64 %tasks, 3
  %job.2 = insertvalue %Job %job.1, ptr %args, 4
  %job.3 = insertvalue %Job %job.2, ptr %rets, 5
  store %Job %job.3, ptr %job
  %users = getelementptr %Job, ptr %job, i64 0, i32 2
  %done = getelementptr %Job, ptr %job, i64 0, i32 1
  %small = icmp sle i64 %useful, 1
  br i1 %shared, label %share, label %alone
alone:
  call void @work(ptr %job)
  ret ptr null
share:
  br i1 %small, label %work, label %count
count:
  %pooled = call i1 @api(ptr %api, i64 12, i64 32, ptr %context, ptr %threads, ptr null)
  %pool = load i64, ptr %threads
  %fewer = icmp slt i64 %pool, %useful
  %wanted = select i1 %fewer, i64 %pool, i64 %useful
  br i1 %pooled, label %more, label %work
more:
  %running = phi i64 [1, %count], [%running.next, %schedule]
  %enough = icmp sge i64 %running, %wanted
  br i1 %enough, label %work, label %schedule
schedule:
  %running.next = add i64 %running, 1
  atomicrmw add ptr %users, i64 1 monotonic
  %scheduled = call i1 @api(ptr %api, i64 11, i64 40, ptr %context, ptr @help, ptr %job)
  br i1 %scheduled, label %more, label %refused
refused:
  call void @leave(ptr %job)
  br label %work
work:
  call void @work(ptr %job)
  br label %wait
wait:                                                    ; only for tasks that are running now
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %out, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
out:
  call void @leave(ptr %job)
  ret ptr null
}
"""


def task_table(sizes: Sequence[int], ids: Sequence[int], fresh: dict[int, int]) -> np.ndarray:
    """Returns the int64 rows that tell the handler what to do.

    The first is ``(tasks, useful threads, advised results)``. Each task is ``(place, leaf, start,
    stop)``. Last come ``(result, bytes)`` for the large ones of ``fresh``, the newly allocated.
    """
    length = _TASK * max(1, min(16, sum(sizes) // (64 * _TASK)))
    rows = [
        (place, leaf, start, min(start + length, size))
        for place, (leaf, size) in enumerate(zip(ids, sizes, strict=True))
        for start in range(0, size, length)
    ]
    advised = [(i, n, 0, 0) for i, n in fresh.items() if n >= 1 << 20 and sys.platform == "linux"]
    head = len(rows), sum(sizes) // (4 * _TASK), len(advised), 0
    return np.array([head, *rows, *advised], np.int64)
