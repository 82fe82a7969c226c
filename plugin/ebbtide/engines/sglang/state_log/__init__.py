"""The log that defers a pool's state writes, and when a server has one."""
