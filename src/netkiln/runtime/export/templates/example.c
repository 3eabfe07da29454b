/* Runs the model on files:  example WEIGHTS THREADS RUNS [SIZES FILE]...
   Each input has its sizes, such as 1,128, and a file of raw elements. Output i goes to output<i>.bin.
   Build it with:  cc -O2 example.c lib${name}.a -lm -lpthread -o example */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "${name}.h"

#ifdef _WIN32 /* whose C library has its own pair of functions for aligned memory */
#include <malloc.h>
#define aligned_alloc(alignment, bytes) _aligned_malloc(bytes, alignment)
#define free _aligned_free
#endif

static void require(int holds, const char *subject, const char *message) {
    if (holds) return;
    fprintf(stderr, "error: %s: %s\n", subject, message);
    exit(1);
}

static void *allocate(int64_t bytes) {
    void *memory = aligned_alloc(64, (size_t)(bytes / 64 + 1) * 64);
    require(memory != NULL, "memory", "there is too little");
    return memory;
}

static void *read_file(const char *path, int64_t bytes) {
    FILE *file = fopen(path, "rb");
    require(file != NULL, path, "cannot be opened");
    void *content = allocate(bytes);
    require((int64_t)fread(content, 1, (size_t)bytes, file) == bytes && fgetc(file) == EOF, path, "has the wrong size");
    fclose(file);
    return content;
}

/* Negative while the shape is unknown. */
static int64_t bytes_of(const ${name}_port *port, const ${name}_tensor *tensor) {
    int64_t bytes = port->element_bytes;
    for (int axis = 0; axis < port->rank; axis++) {
        if (tensor->shape[axis] < 0) return -1;
        bytes *= tensor->shape[axis];
    }
    return bytes;
}

static double milliseconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
    require(argc == 4 + 2 * ${NAME}_INPUTS, "usage", "example WEIGHTS THREADS RUNS [SIZES FILE]...");
    int threads = atoi(argv[2]), runs = atoi(argv[3]);
    require(threads > 0 && runs > 0, "usage", "THREADS and RUNS must be positive");
    void *weights = read_file(argv[1], ${NAME}_WEIGHTS_BYTES), *context = allocate(${NAME}_CONTEXT_BYTES(threads));
    int result = ${name}_open(context, ${NAME}_CONTEXT_BYTES(threads), weights, ${NAME}_WEIGHTS_BYTES, threads);
    require(result == ${NAME}_OK, "open", ${name}_message(context));

    ${name}_tensor inputs[${NAME}_INPUTS + 1], outputs[${NAME}_OUTPUTS + 1];
    for (int i = 0; i < ${NAME}_INPUTS; i++) {
        char *sizes = argv[4 + 2 * i];
        for (int axis = 0; axis < ${name}_inputs[i].rank; axis++) {
            inputs[i].shape[axis] = strtoll(sizes, &sizes, 10);
            sizes += *sizes == ',';
        }
    }
    int64_t workspace_bytes;
    result = ${name}_query(context, inputs, outputs, &workspace_bytes);
    require(result == ${NAME}_OK, "query", ${name}_message(context));
    for (int i = 0; i < ${NAME}_INPUTS; i++)
        inputs[i].data = read_file(argv[5 + 2 * i], bytes_of(&${name}_inputs[i], &inputs[i]));
    void *results[${NAME}_OUTPUTS + 1], *workspace = allocate(workspace_bytes);
    for (int i = 0; i < ${NAME}_OUTPUTS; i++)
        outputs[i].data = results[i] = allocate(bytes_of(&${name}_outputs[i], &outputs[i]));

    double fastest = 1e300;
    while (runs > 0) {
        double began = milliseconds();
        result = ${name}_run(context, inputs, outputs, workspace, &workspace_bytes);
        double taken = milliseconds() - began;
        if (result == ${NAME}_WORKSPACE_TOO_SMALL) {
            free(workspace);
            workspace = allocate(workspace_bytes *= 2);
            continue;
        }
        require(result == ${NAME}_OK, "run", ${name}_message(context));
        fastest = taken < fastest ? taken : fastest;
        runs--;
    }
    printf("%.3f ms\n", fastest);

    for (int i = 0; i < ${NAME}_OUTPUTS; i++) {
        char path[32];
        snprintf(path, sizeof path, "output%d.bin", i);
        FILE *file = fopen(path, "wb");
        size_t bytes = (size_t)bytes_of(&${name}_outputs[i], &outputs[i]);
        require(file && fwrite(outputs[i].data, 1, bytes, file) == bytes && !fclose(file), path, "cannot be written");
        printf("%s:", path);
        for (int axis = 0; axis < ${name}_outputs[i].rank; axis++) printf(" %lld", (long long)outputs[i].shape[axis]);
        printf("\n");
    }

    ${name}_close(context);
    for (int i = 0; i < ${NAME}_INPUTS; i++) free(inputs[i].data);
    for (int i = 0; i < ${NAME}_OUTPUTS; i++) free(results[i]);
    free(workspace), free(context), free(weights);
    return 0;
}
