"""The model to protobuf and back."""
