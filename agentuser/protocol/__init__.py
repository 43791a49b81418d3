"""Every request, reply and operation that crosses a process, as a type; and their framing."""
