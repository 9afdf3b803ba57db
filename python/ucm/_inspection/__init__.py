"""What a store holds, seen from outside a running engine."""
