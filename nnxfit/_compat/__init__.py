"""Every use of another library's insides. docs/architecture.md lists them, each with its test and its fallback."""
