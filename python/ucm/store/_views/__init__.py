"""The C store behind upstream's V0 and V1 interfaces."""
