"""Follow what is saved and what is loaded, and find the tensors that a load leaves unwritten."""
