"""The store under upstream UCM's interfaces: thin views of the one in C."""
