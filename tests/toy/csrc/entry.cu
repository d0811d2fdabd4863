// Host code only, like vLLM's entry units.
const char* entry_file() { return __FILE__; }
