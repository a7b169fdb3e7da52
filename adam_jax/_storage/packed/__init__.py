"""Both of Adam's moments in 2 bytes a weight. Only this folder knows how."""
