"""Logs of what each user did and when, as interactions for `ncf` or as samples with a history."""
