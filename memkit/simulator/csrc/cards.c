#include "cards.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum {
    FIRST_PCI_BUS = 1,
    UUID_PREFIX = 0xca7d, /* a UUID is these two bytes, the card's index in two more, then zeros */
};

static pthread_once_t configured = PTHREAD_ONCE_INIT;
static int count;
static uint64_t totals[MAX_CARDS];
static uint64_t context_cost;
static char *path;

/* Without all three variables there are no cards. */
static void configure(void) {
    char *sizes = getenv("GPUSIM_MIB");
    const char *context_mib = getenv("GPUSIM_CONTEXT_MIB");
    const char *ledger = getenv("GPUSIM_LEDGER");
    if (!sizes || !context_mib || !ledger) {
        return;
    }
    while (*sizes && count < MAX_CARDS) {
        totals[count++] = strtoull(sizes, &sizes, 10) * MIB;
        if (*sizes == ',') {
            sizes++;
        }
    }
    context_cost = strtoull(context_mib, NULL, 10) * MIB;
    path = strdup(ledger);
}

int card_count(void) {
    pthread_once(&configured, configure);
    return count;
}

uint64_t card_total(int card) {
    return card >= 0 && card < card_count() ? totals[card] : 0;
}

uint64_t context_bytes(void) {
    pthread_once(&configured, configure);
    return context_cost;
}

const char *ledger_path(void) {
    pthread_once(&configured, configure);
    return path;
}

bool setting_is(const char *variable, const char *value) {
    const char *text = getenv(variable);
    return text && strcmp(text, value) == 0;
}

uint64_t setting_number(const char *variable, uint64_t fallback) {
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : fallback;
}

int card_pci_bus(int card) {
    return card + FIRST_PCI_BUS;
}

int card_on_pci_bus(int bus) {
    return bus - FIRST_PCI_BUS;
}

void card_pci_bus_id(int card, char *text, int size) {
    snprintf(text, size, "0000:%02x:00.0", card_pci_bus(card));
}

void card_uuid(int card, char bytes[UUID_BYTES]) {
    const unsigned char uuid[UUID_BYTES] = {UUID_PREFIX >> 8, UUID_PREFIX & 0xff, 0, card};
    memcpy(bytes, uuid, sizeof uuid);
}

void card_uuid_text(int card, char text[UUID_TEXT_BYTES]) {
    snprintf(text, UUID_TEXT_BYTES, "GPU-%04x%04x-0000-0000-0000-000000000000", UUID_PREFIX, (uint16_t)card);
}
