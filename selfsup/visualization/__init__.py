"""Drawing images and charts."""
