"""Tables in a file beside the SavedModel, which the server maps, and looks up with an op of ours."""
