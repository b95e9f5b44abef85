"""Reading and writing files, and downloading them from the hub. Internal."""
