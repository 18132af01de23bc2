"""What users set: options, URLs and the shared secret."""
