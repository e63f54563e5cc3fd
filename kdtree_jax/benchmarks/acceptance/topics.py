"""Subjects for made-up prompts. A language model wrote these lists."""


def _items(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split(",")]


GENERAL = _items("""
    photosynthesis, cell division, DNA, evolution, bacteria, viruses, the immune system, vaccines,
    the human heart, sleep, memory, digestion, vitamins, allergies, antibiotics, first aid,
    gravity, magnetism, electricity, friction, sound waves, lasers, nuclear power, batteries,
    the periodic table, acids and bases, rust, plastics, crystals, the speed of light, heat pumps,
    black holes, the Moon, Mars, comets, telescopes, satellites, solar eclipses, space stations,
    volcanoes, earthquakes, glaciers, rivers, deserts, rainforests, coral reefs, ocean tides,
    hurricanes, climate change, recycling, wind farms, air pollution, clean water, wildfires,
    wolves, elephants, whales, owls, ants, octopuses, penguins, horses, cats, bird migration,
    ancient Egypt, the Roman Empire, the Vikings, the Silk Road, medieval castles, the Aztecs,
    the Renaissance, the printing press, the French Revolution, the Industrial Revolution,
    the Cold War, the Ottoman Empire, samurai, pirates, archaeology, the Great Depression,
    democracy, elections, human rights, juries, copyright, the United Nations, local government,
    inflation, interest rates, the stock market, taxes, insurance, mortgages, saving for retirement,
    credit cards, international trade, advertising, small businesses, supply chains, budgeting,
    job interviews, remote work, public speaking, time management, teamwork, leadership, burnout,
    negotiation, customer service, meetings, changing careers, volunteering, mentoring,
    the internet, passwords, cloud computing, machine learning, operating systems, encryption,
    smartphones, social media, video games, robots, open source software, online privacy, email,
    programming languages, unit testing, version control, web browsers, 3D printing, Wi-Fi,
    prime numbers, fractions, probability, geometry, statistics, calculus, infinity, graph theory,
    free will, Stoicism, ethics, logic, happiness, Buddhism, Greek myths, the scientific method,
    habits, stress, motivation, friendship, parenting, grief, meditation, procrastination, empathy,
    homework, learning a language, libraries, universities, exams, reading, handwriting, grammar,
    poetry, Shakespeare, science fiction, detective novels, fairy tales, journalism, translation,
    oil painting, sculpture, photography, pottery, museums, fashion, animation, documentaries,
    theatre, ballet, Gothic cathedrals, skyscrapers, bridges, city planning, interior design,
    trains, electric cars, bicycles, airports, cargo ships, traffic jams, road trips, hotels,
    Japan, Brazil, India, Canada, Kenya, Australia, Italy, Iceland, Mexico, Paris, New York,
    moving house, house cleaning, plumbing, woodworking, knitting, laundry, weddings, birthdays,
    camping, board games, chess, fishing, yoga, collecting stamps, magic tricks, neighbours
""")

# Four fields that the list above leaves out: food, music, sport and growing plants.
OTHER = _items("""
    sourdough bread, making soup, cheese, roasting coffee, spices, pickling, chocolate, fresh pasta,
    the violin, jazz, choirs, drums, opera, writing songs, tuning a piano, folk music,
    tennis, marathons, basketball, rowing, cricket, ski jumping, the Olympic Games, boxing,
    compost, growing tomatoes, roses, orchards, weeds, greenhouses, bonsai, crop rotation
""")

READERS = _items("""
    a child, a teenager, a beginner, an expert, a busy manager, my grandmother, a new colleague,
    a class of students, a sceptical friend, a tourist, a journalist, a worried parent
""")

CHARACTERS = _items("""
    a retired teacher, a young engineer, two sisters, a lost dog, a night nurse, an old sailor,
    a shy student, a taxi driver, a curious robot, a village doctor, a detective, a queen
""")

CODE_TASKS = _items("""
    reverses a string, counts the words in a file, finds the largest number in a list,
    checks whether a number is prime, merges two sorted lists, removes duplicates from a list,
    computes a factorial, does a binary search, checks for a palindrome, flattens a nested list,
    converts Celsius to Fahrenheit, computes an average, counts vowels, transposes a matrix,
    finds the greatest common divisor, validates an email address, shuffles a deck of cards,
    lists the Fibonacci numbers, sorts names by length, capitalizes each word, parses a date
""")

# The narrow task's tables and columns. The last quarter of each list is held out.
TABLES = _items("""
    orders, customers, employees, products, invoices, students, flights, books, patients, payments,
    tickets, vehicles, shipments, accounts, courses, movies, suppliers, bookings, devices, projects,
    stores, articles, loans, members, rentals, donations, parcels, contracts, sensors, auctions,
    repairs, licences
""")
NUMBER_COLUMNS = _items("""
    price, amount, quantity, salary, age, score, weight, duration, rating, balance, total, discount,
    distance, cost, height, capacity
""")
TEXT_COLUMNS = _items("""
    name, city, status, category, country, department, title, owner, colour, region, brand, language
""")
