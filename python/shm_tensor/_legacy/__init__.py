"""What MegatronApp's two modules share. Private: new code uses shm_tensor.pipeline."""
