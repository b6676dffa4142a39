"""Rules about tensors on the wrong device, and about copies between devices."""
