"""Tables and dense weights on parameter servers."""
