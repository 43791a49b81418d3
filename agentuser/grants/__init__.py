"""Path grants: the walk that brings a tree in line, handback, protected files and mounts."""
