"""UCM as the storage back end of SGLang's hierarchical cache, HiCache."""
