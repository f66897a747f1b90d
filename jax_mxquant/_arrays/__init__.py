"""`MXArray`, and the public functions that make, restore and measure one."""
