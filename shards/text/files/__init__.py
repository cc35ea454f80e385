"""From the names that a user gives to lines and JSON values, whatever the compression and the encoding."""
