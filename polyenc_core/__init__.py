"""What every other package stands on. It knows no run, model or index."""
