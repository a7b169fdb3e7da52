"""The XLA FFI handler around a loop: it shares the tasks out on XLA's own threads.

The structures follow version 0.3 of ``xla/ffi/api/c_api.h``, under ``jax.ffi.include_dir()``.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
%Row = type [9 x i64]                                    ; of `task_table`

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
  %head = load %Row, ptr %table
  %leaves = extractvalue %Row %head, 3
  %at = getelementptr %Row, ptr %table, i64 %task, i64 9
  %row = load %Row, ptr %at
  %place = extractvalue %Row %row, 0
  %leaf = extractvalue %Row %row, 1
  %start.first = extractvalue %Row %row, 2
  %stop.last = extractvalue %Row %row, 3
  %length = extractvalue %Row %row, 4
  %instance.first = extractvalue %Row %row, 5
  %instance.step = extractvalue %Row %row, 6
  %position.first = extractvalue %Row %row, 7
  %position.step = extractvalue %Row %row, 8
  br label %stretch
stretch:
  %start = phi i64 [%start.first, %run], [%stop, %stretch]
  %instance = phi i64 [%instance.first, %run], [%instance.next, %stretch]
  %position = phi i64 [%position.first, %run], [%position.next, %stretch]
  %stop = add i64 %start, %length
  %before = mul i64 %instance, %leaves
  %own = add i64 %before, %leaf
  %shift = sub i64 %position, %start
  call void @stretch(ptr %args, ptr %rets, i64 %place, i64 %instance, i64 %own,
                     i64 %start, i64 %stop, i64 %shift)
  %instance.next = add i64 %instance, %instance.step
  %position.next = add i64 %position, %position.step
  %more = icmp slt i64 %stop, %stop.last
  br i1 %more, label %stretch, label %finished
finished:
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
  %at = getelementptr %Row, ptr %rows, i64 %i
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
  %fresh.rows = getelementptr %Row, ptr %table, i64 %tasks, i64 9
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


class Part(NamedTuple):
    """What a device has of one leaf."""

    leaf: int  # its place in the state
    shape: tuple[int, ...]
    whole: tuple[int, ...] | None  # one instance's shape on all devices, if positions matter
    axes: int  # how many of `shape` are those of vmap

    def levels(self) -> list[tuple[int, int, int]]:
        """Returns axes as (length, step of the instance, step of the position), innermost first.

        The first is a stretch of neighbouring positions. Axes that can be walked as one are merged.
        """
        batch, own = self.shape[: self.axes], self.shape[self.axes :]
        steps = [(0, math.prod((self.whole or own)[i + 1 :])) for i in range(len(own))]
        steps = [(math.prod(batch[i + 1 :]), 0) for i in range(self.axes)] + steps
        levels = [(1, 0, 1)]
        for length, step in zip(reversed(self.shape), reversed(steps), strict=True):
            inner, instance, position = levels[-1]
            if length == 1 or step == (inner * instance, inner * position):
                levels[-1] = inner * length, instance, position
            else:
                levels.append((length, *step))
        return levels


def _tasks(part: Part, most: int) -> Iterator[tuple[int, ...]]:
    """Yields rows of at most ``most`` elements: a piece of a long stretch, or some short ones."""
    (length, _, _), (rows, *steps), *outer = [*part.levels(), (1, 0, 0)]
    together, start = max(most // max(length, 1), 1), 0
    for index in itertools.product(*(range(level[0]) for level in reversed(outer))):
        instance, position = (
            sum(i * level[k] for i, level in zip(index, reversed(outer), strict=True))
            for k in (1, 2)
        )
        for row, column in itertools.product(range(0, rows, together), range(0, length, most)):
            piece = min(most, length - column)
            stop = start + piece * min(together, rows - row)
            first = instance + row * steps[0], position + row * steps[1] + column
            yield part.leaf, start, stop, piece, first[0], steps[0], first[1], steps[1]
            start = stop


def table(tasks: list[Any], size: int, leaves: int, advised: list[Any], grids: Any) -> np.ndarray:
    """Returns the int64 rows that tell the handler what to do.

    The first is ``(tasks, useful threads, advised results, the state's leaves, the first grid)``.
    Each task is ``(place, leaf, start, stop, length of a stretch, instance, its step, position, its
    step)``. Then come ``(result, bytes)`` for each advised result, and a `Grid` for each place.
    """
    head = len(tasks), size // (4 * _TASK), len(advised), leaves, 1 + len(tasks) + len(advised)
    rows = head, *tasks, *advised, *grids
    return np.array([(*row, *[0] * (9 - len(row))) for row in rows], np.int64)


def task_table(
    parts: Sequence[Part], leaves: int, fresh: dict[int, int], grids: Sequence[Any] = ()
) -> np.ndarray:
    """Returns the `table` of a step. ``fresh`` has the bytes of each newly allocated result."""
    size = sum(math.prod(part.shape) for part in parts)
    most = _TASK * max(1, min(16, size // (64 * _TASK)))
    rows = [(place, *task) for place, part in enumerate(parts) for task in _tasks(part, most)]
    advised = [(i, n) for i, n in fresh.items() if n >= 1 << 20 and sys.platform == "linux"]
    return table(rows, size, leaves, advised, grids)
