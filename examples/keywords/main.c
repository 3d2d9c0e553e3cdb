/* Prints the digit spoken in each WAV file that clips.txt lists. A block of samples at a time goes
   to the model, as it would from a microphone's interrupt. */
#include <stdio.h>
#include <string.h>

#include "keywords.h"

#define BLOCK 128 /* 16 ms */

static _Alignas(8) char state[keywords_STATE_BYTES];
static char scratch[keywords_PROCESS_SCRATCH_BYTES(BLOCK)];

/* The number of samples, which come next; or -1 unless they are 16-bit, mono and at 8 kHz. */
static long read_header(FILE *wav) {
    static const uint16_t wanted[] = {1, 1, 8000, 0, 16000, 0, 2, 16};
    char riff[12], format[sizeof wanted] = {0};
    struct { char name[4]; uint32_t size; } chunk;
    if (!fread(riff, sizeof riff, 1, wav) || memcmp(riff + 8, "WAVE", 4)) return -1;
    while (fread(&chunk, sizeof chunk, 1, wav)) {
        if (!memcmp(chunk.name, "data", 4))
            return memcmp(format, wanted, sizeof wanted) ? -1 : (long)(chunk.size / 2);
        if (!memcmp(chunk.name, "fmt ", 4)) chunk.size -= fread(format, 1, sizeof format, wav);
        fseek(wav, chunk.size + chunk.size % 2, SEEK_CUR);
    }
    return -1;
}

/* After each block, the scores are those of all the sound so far. */
static int listen(FILE *wav, long samples) {
    int16_t block[BLOCK];
    float scores[keywords_Y_SIZE];
    size_t count;
    keywords_reset(state);
    do {
        count = fread(block, sizeof *block, samples < BLOCK ? samples : BLOCK, wav);
        keywords_process(block, scores, count, NULL, state, scratch);
    } while (count && (samples -= count));

    int best = 0;
    for (int digit = 1; digit < keywords_Y_SIZE; digit++)
        if (scores[digit] > scores[best]) best = digit;
    return best;
}

static int fail(const char *name, const char *cause) {
    fputs(name, stderr);
    fputs(cause, stderr);
    return 1;
}

int main(void) {
    char name[256];
    FILE *list = fopen("clips.txt", "r");
    if (!list) return fail("clips.txt", " can't be opened.\n");
    while (fgets(name, sizeof name, list)) {
        name[strcspn(name, "\r\n")] = '\0';
        if (!*name) continue;
        FILE *wav = fopen(name, "rb");
        if (!wav) return fail(name, " can't be opened.\n");
        long samples = read_header(wav);
        if (samples < 0) return fail(name, " isn't a WAV file of 16-bit mono samples at 8 kHz.\n");
        const char answer[] = {' ', '0' + listen(wav, samples), '\0'};
        fputs(name, stdout);
        puts(answer);
        fclose(wav);
    }
    return 0;
}
