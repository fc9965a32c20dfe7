"""What the training loop calls beside the step itself."""
