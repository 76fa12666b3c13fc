"""The whole product, through its command line, on real container engines."""
