"""What one request's schemas, regex and tools may cost. docs/constrained-decoding.md lists them."""

MAX_CHARACTERS = 500_000  # as JSON, all together

# For one value of a schema:
MAX_BRANCHES = 4096  # alternatives, once unions and intersections are multiplied out
MAX_PROPERTIES = 4096  # over all its alternatives
MAX_KEY_PATTERNS = 16

# For the worker process that writes a new grammar and tries it:
CPU_SECONDS = 2.0
WALL_SECONDS = 8.0  # with the wait for a free worker
WORKER_BYTES = 256 * 2**20
MAX_WORKERS = 12

# For masks. llguidance counts its lexer's work in "fuel", of which it spends some 30,000 in 1 ms.
MASK_FUEL = 1_000_000
OUTPUT_FUEL = 30_000_000  # the lexer keeps what it builds, so this bounds its memory
OUTPUT_STATES = 250_000
PARSER_ALTERNATIVES = 10_000  # at one place in an output. The parser's time grows with their square
