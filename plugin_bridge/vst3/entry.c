/* The symbols that a host looks for in a VST3 binary. abi.py fills in the factory and does the rest. */
void *factory;
void *GetPluginFactory(void) { return factory; }
_Bool ModuleEntry(void *handle) { return 1; }
_Bool ModuleExit(void) { return 1; }
