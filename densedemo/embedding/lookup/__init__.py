"""How keys get to their owners, in their own step or a step early."""
