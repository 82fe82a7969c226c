"""The log that stands in for a verify's snapshots, and when a server has one."""
