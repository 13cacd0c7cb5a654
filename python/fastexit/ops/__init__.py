"""The custom ops. Each family has one module, and the other modules are what they share."""
