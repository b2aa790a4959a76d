// Compiles a CUDA file to PTX with NVRTC, which comes without a command line of its own.
// Usage: to_ptx SOURCE [NVRTC OPTION]... > OUT.ptx

#include <stdio.h>
#include <stdlib.h>

int nvrtcCreateProgram(void **program, const char *source, const char *name, int count, const char **headers,
                       const char **names);
int nvrtcCompileProgram(void *program, int count, char **options);
int nvrtcGetProgramLogSize(void *program, size_t *size);
int nvrtcGetProgramLog(void *program, char *log);
int nvrtcGetPTXSize(void *program, size_t *size);
int nvrtcGetPTX(void *program, char *ptx);

static int print(void *program, int (*get_size)(void *, size_t *), int (*get)(void *, char *), FILE *to) {
    size_t size = 0;
    if (get_size(program, &size)) return 1;
    char *text = calloc(size + 1, 1);
    const int failed = !text || get(program, text) || fputs(text, to) < 0;
    free(text);
    return failed;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fputs("usage: to_ptx SOURCE [NVRTC OPTION]...\n", stderr);
        return 2;
    }
    char source[4096];
    snprintf(source, sizeof source, "#include \"%s\"\n", argv[1]);
    void *program;
    if (nvrtcCreateProgram(&program, source, "hearth.cu", 0, NULL, NULL)) return 1;
    const int failed = nvrtcCompileProgram(program, argc - 2, argv + 2);
    print(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog, stderr);
    return failed || print(program, nvrtcGetPTXSize, nvrtcGetPTX, stdout);
}
