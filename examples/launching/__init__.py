"""Starting a program: `command_line` parses its flags, and `cluster` starts its other processes."""
