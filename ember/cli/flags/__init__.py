"""Groups of flags that several commands share. Each file adds its flags, and reads them."""
