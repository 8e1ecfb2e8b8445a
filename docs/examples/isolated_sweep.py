import memkit


@memkit.isolated
def trial(rows):
    import torch

    hidden = torch.ones(rows, 1024, device="cuda").exp()
    return len(hidden)


memkit.limit(max_memory="2GiB")
for rows in (400_000, 100_000):
    try:
        print(f"{trial(rows)} rows fit")
    except Exception as error:
        print(f"{rows} rows: {memkit.diagnose(error).cause}")
print("Pools in this process:", dict(memkit.usage().devices[0].allocators))
