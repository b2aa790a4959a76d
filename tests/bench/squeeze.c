// Locks memory until only BYTES are available, prints a line, and holds it until its input ends.
//
//     squeeze BYTES

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

static const long long STEP = 256 << 20, CLOSE_ENOUGH = 8 << 20;

static long long available(void) {
    FILE *file = fopen("/proc/meminfo", "r");
    char line[256];
    long long kibibytes = 0;
    while (file != NULL && fgets(line, sizeof line, file) != NULL && sscanf(line, "MemAvailable: %lld", &kibibytes) != 1) {
    }
    if (file != NULL) {
        fclose(file);
    }
    return kibibytes << 10;
}

int main(int argc, char **argv) {
    if (argc != 2 || available() == 0) {
        return 2;
    }
    // Should memory run out all the same, this process is the one to go.
    FILE *score = fopen("/proc/self/oom_score_adj", "w");
    if (score == NULL || fputs("1000", score) < 0 || fclose(score) != 0) {
        return 1;
    }
    for (long long excess; (excess = available() - atoll(argv[1])) > CLOSE_ENOUGH;) {
        const size_t size = (size_t)(excess < STEP ? excess : STEP);
        void *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block == MAP_FAILED || mlock(block, size) != 0) {
            perror("squeeze");
            return 1;
        }
    }
    puts("locked");
    fflush(stdout);
    while (getchar() != EOF) {
    }
    return 0;
}
