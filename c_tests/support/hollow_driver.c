/* A driver so old that it starts, but lacks the calls that the library needs. */
int cuInit(unsigned flags) { return (int)flags; }
