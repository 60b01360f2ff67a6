// Prints a model's answer to an OpenAI chat request as it comes.
//
//     answer FOLDER '{"messages": [{"role": "user", "content": "Name a river."}]}'

#include <stdio.h>
#include <string.h>

#include "wastenot.h"

static bool print(const WastenotUpdate *update, void *out) {
    if (update->kind != WASTENOT_NEWS_CONTENT) return true;
    return fwrite(update->text, 1, update->length, out) == update->length && fflush(out) == 0;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: answer FOLDER REQUEST\n", stderr);
        return 2;
    }
    WastenotModel *model = NULL;
    WastenotInput *input = NULL;
    WastenotError error;
    bool failed = wastenot_open(argv[1], NULL, &model, &error) ||
                  wastenot_input_from_chat(model, argv[2], strlen(argv[2]), NULL, 0, &input, &error) ||
                  wastenot_generate(model, input, NULL, print, stdout, NULL, &error);
    if (failed) fprintf(stderr, "error: %s\n", error.message);
    else putchar('\n');
    wastenot_input_free(input);
    wastenot_close(model);
    return failed;
}
