/* The physical cards, as the environment describes them. A "card" is an index into them, as NVML counts. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum {
    MAX_CARDS = 8,
    NO_CARD = -1,
    UUID_BYTES = 16,
    UUID_TEXT_BYTES = 41,
};

int card_count(void);
uint64_t card_total(int card); /* 0 if there is no such card */
uint64_t context_bytes(void);
const char *ledger_path(void);

/* The settings that imitate one kind of machine or another. They are read at each use. */
bool setting_is(const char *variable, const char *value);
uint64_t setting_number(const char *variable, uint64_t fallback);

int card_pci_bus(int card);
int card_on_pci_bus(int bus);
void card_pci_bus_id(int card, char *text, int size);
void card_uuid(int card, char bytes[UUID_BYTES]);
void card_uuid_text(int card, char text[UUID_TEXT_BYTES]);

#pragma GCC visibility pop
