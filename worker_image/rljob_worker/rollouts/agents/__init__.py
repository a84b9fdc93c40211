"""Episodes of many turns. Tools, environments and programs differ only in who decides the next one."""
