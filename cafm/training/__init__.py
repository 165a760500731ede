"""From a configuration to a trained model. Start reading at `loop.py`."""
