"""One walk of a granted tree: say what each path is, decide its ACL, and write that. Also handback."""
