// Preloaded into llama.cpp's programs. They print through a thread that they do not wait for when they exit, so on a
// busy machine they lose the end of their output, whichever library they run on.

__attribute__((weak)) void *common_log_main(void) __asm__("_Z15common_log_mainv");
__attribute__((weak)) void common_log_pause(void *) __asm__("_Z16common_log_pauseP10common_log");

__attribute__((destructor)) static void drain(void) {
    if (common_log_main && common_log_pause) {
        common_log_pause(common_log_main());
    }
}
