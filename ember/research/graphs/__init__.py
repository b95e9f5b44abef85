"""Attribution graphs: the direct effects among one prompt's neurons or features."""
