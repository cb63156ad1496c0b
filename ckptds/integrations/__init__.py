"""One outside framework a module. Each needs the extra of its name, and is imported only on request."""
