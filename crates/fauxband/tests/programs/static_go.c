/* Linked statically, it looks like what Go's linker makes. It fails if given an argument. */
__attribute__((section(".go.buildinfo"), used)) static const char build_info[] = "\xff Go buildinf:";

int main(int count, char **arguments) {
    (void)arguments;
    return count - 1;
}
