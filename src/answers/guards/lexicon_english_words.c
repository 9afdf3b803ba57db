/* English content words. Words that an everyday question could tell apart are marked narrow. */
#include "answers/guards/lexicon.h"

const struct ucm_lexicon_row ucm_english_words[] = {
    {UCM_ROLE_SYNONYM, UCM_INFLECTED, 0,
     "buy, purchase; fix, repair, mend, ~resolve/solve, ~troubleshoot; "
     "start, begin, commence, start/begin to; end, finish, conclude; remove, get rid of, "
     "eliminate, ~delete/erase, ~uninstall; make, ~create, ~cook, ~prepare, ~build/construct, "
     "~bake, ~brew, ~produce, ~generate; change, modify, alter, ~edit, ~replace, ~switch; "
     "choose, select, pick; get, obtain, acquire; enable, activate, turn/switch on; "
     "disable, deactivate, turn/switch off; restart, reboot; set up, setup, ~install, "
     "^installation, ~configure; log/sign in, login, log on; log/sign out, logout, log off; "
     "sign up, register; back up, backup; check, verify, ~test; find, locate, find out; "
     "search for, look for; show, display; need, require; use, utilize, utilise; help, assist; "
     "happen, occur, take place; improve, enhance, get better at; increase, boost, ~raise; "
     "reduce, decrease, lower, cut down on; stop, ~quit, ~halt, give up; prevent, ~avoid; "
     "store, ~keep; allow, permit; recommend, suggest; answer, reply, respond; try, attempt; "
     "work, ~function, ~operate; cause, lead to, result in; affect, impact, influence; "
     "calculate, compute, work out; combine, ~merge, ~join, ~concatenate; convert, ~transform; "
     "run, ~execute; copy, duplicate; learn, ~study; talk, speak; live, reside; die, pass away; "
     "visit, travel to, go to; recover, restore; undo, revert; exercise, workout; "
     "relieve, ease, alleviate; deal/cope with, handle, manage; "
     "care for, take care of, look after; clean, ~wash; meditate, meditation; "
     "invest, investment; pay, payment; eat, consume; shut, close; "
     "throw away, discard, dispose of; unclog, unblock; iterate/loop over/through; "
     "lose weight, slim down; fall asleep, get to sleep; leak, leaky, drip; organize, organise; "
     "analyze, analyse; optimize, optimise; memorize, memorise; apologize, apologise; "
     "practice, practise; summarize, summarise; recognize, recognise"},
    {UCM_ROLE_SYNONYM, UCM_INFLECTED, 0,
     "car, automobile; movie, film; photo, photograph, picture, pic, ~image; child, kid; "
     "phone, telephone; cellphone, cell/mobile phone; tv, television; fridge, refrigerator; "
     "bike, bicycle; plane, airplane, aeroplane; faucet, tap; sofa, couch; "
     "trash, garbage, rubbish; :sea, ~sea, ~ocean; doctor, physician; lawyer, attorney; "
     "medicine, medication; illness, disease, sickness; symptom, ~sign; "
     "benefit, advantage, pros, upside; drawback, disadvantage, downside, cons; problem, issue; "
     "mistake, error; kind, type, variety; folder, directory; app, application; email, e-mail; "
     "website, web site; job, occupation; salary, wage; company, firm; vacation, holiday; "
     "trip, journey; apartment, flat; house, ~home; tire, tyre; color, colour; flavor, flavour; "
     "center, centre; favorite, favourite; gray, grey; license, licence; theater, theatre; "
     "math, maths, mathematics; mom, mum, mother; dad, father; baby, infant; "
     "stomach, belly, tummy; resume, cv; goal, aim; tip, advice; substitute, replacement; "
     "human, human being; capital, capital city; autumn, the fall; stand for, short for; "
     "time zone, timezone, what/which time zone; lifespan, life span/expectancy; "
     "latest, most recent, newest; solar system, our solar system; "
     "best time, when is the best time; weather, how is the weather, weather like; "
     "science fiction, sci fi; dictionary, dict; repository, repo; information, info; "
     "ad, advert, advertisement; exam, examination; big, large; bigger, larger; "
     "biggest, largest; small, little; highest, tallest; fastest, quickest; "
     "cheap, inexpensive, affordable; expensive, costly, pricey; easy, simple; "
     "easiest, simplest; hard, difficult; ill, sick; nearest, closest; rich, wealthy; "
     "richest, wealthiest; whole, entire; famous, well known, renowned; correct, ~right; "
     "wrong, incorrect; harmful, bad; many, numerous; healthy, good for you/health; "
     "unhealthy, bad for you/health; almost, nearly; often, frequently; beginner, novice; "
     "each, every; someone, somebody, a person; anyone, anybody; "
     "mostly, largely, mainly, primarily; vitamin a; hepatitis a; plan a; a few; a little"},
    {UCM_ROLE_SYNONYM, UCM_INFLECTED, 0,
     "release, ~publish, ~launch; call, ~name, known as; include, comprise; "
     "consist of, composed of; receive, ~gain; provide, supply, ~offer; participate, take part; "
     "move, relocate; defeat, beat; reach, arrive in/at; return, come/go back; remain, stay; "
     "rebuild, reconstruct; express, ~voice; collect, gather; rescue, ~save; maintain, preserve; "
     "supervise, oversee; propose, put forward; broadcast, ~air; cancel, call off; "
     "abandon, ~desert; announce, declare; appoint, nominate; examine, inspect; "
     "investigate, look into; emphasize, emphasise; demonstrate, illustrate; seem, appear to be; "
     "link, connect; split, ~separate; control, ~regulate; railway, railroad; road, ~street; "
     "place, location, ~site; area, ~zone; era, period; part, piece, ~component, ~portion; "
     "edition, ~version; song, ~track; teacher, educator; student, pupil; screenplay, ~script; "
     "method, technique, ~procedure; theme, ~topic; result, outcome; border, frontier; "
     "shore, coast; harbor, harbour; mollusk, mollusc; program, programme; "
     "neighborhood, neighbourhood; behavior, behaviour; organization, organisation; "
     "defense, defence; labor, labour; honor, honour; catalog, catalogue; video game, videogame; "
     "resident, inhabitant; :north, ~north, ~northern; :south, ~south, ~southern; "
     ":east, ~east, ~eastern; :west, ~west, ~western; northeast, northeastern, "
     "north east/eastern; northwest, northwestern, north west/western; southeast, southeastern, "
     "south east/eastern; southwest, southwestern, south west/western; electric, electrical; "
     "historic, historical; geographic, geographical; alternative, alternate; "
     "huge, enormous, massive; various, diverse; notable, remarkable, noteworthy; "
     "extra, additional; important, significant; sufficient, enough; partly, partially; "
     "finally, eventually; strongly, firmly; immediately, instantly; "
     "afterwards, afterward, subsequently; but, however; therefore, thus, hence; "
     "such as, for example/instance, e.g; only, solely; entirely, completely, totally, fully"},
    {UCM_ROLE_SYNONYM, UCM_INFLECTED, 0,
     ":link, hook up; calm, calm down; :clean, clean out/up; heat, heat up; "
     "get over, recover from; thaw, defrost, thaw out; fill out, fill in; tell if, "
     "tell/know/check/see if/whether, find out if/whether; :buy, shop for; :end, wrap up; "
     "postpone, put off; :relieve, soothe; :prevent, guard against; :search for, look up; "
     "vomit, throw up; go bad, spoil; username, user name; aquarium, fish tank; "
     "pay raise, pay rise; diaper, nappy; eggplant, aubergine; zucchini, courgette; "
     "soda, soft drink; gasoline, petrol; vet, veterinarian; laptop, laptop computer; "
     "vegetable, veggie; teenager, teen; puppy, pup; flu, influenza; toxic, poisonous; "
     "tired, fatigued; scared, afraid, frightened; stuffy, congested; smell, odor, odour; "
     "mold, mould; fiber, fibre; yogurt, yoghurt; donut, doughnut; jewelry, jewellery; "
     "traveler, traveller; olympics, olympic games; side effect, adverse effect; "
     "importance, significance; regex, regular expression; database, db; config, configuration; "
     "high in, rich in; in simple terms, in plain english, in layman's terms, simply"},
    /* Looser synonyms, most of which only a statement may exchange. */
    {UCM_ROLE_SYNONYM, UCM_INFLECTED, 0,
     ":establish, ~form; :help, ~support, ~aid; :get, ~achieve, ~earn; "
     ":show, ~present, ~exhibit; :kind, ~species, ~sort of; :combine, ~consolidate, ~unite, "
     "~amalgamate; :run, ~conduct; :end, ~complete, ~terminate; :stop, ~cease, ~discontinue; "
     ":use, ~employ; :choose, ~elect; :increase, ~expand, ~extend, ~enlarge; "
     ":reduce, ~diminish, ~lessen; :problem, ~difficulty, ~trouble; :famous, ~celebrated, "
     "~prominent, ~prestigious; :job, ~profession; :company, ~corporation, ~enterprise; "
     ":movie, motion picture; :correct, ~proper; :exam, ~assessment; :shut, shut/close down; "
     ":hit, ~hit, ~strike; :murder, ~murder, ~assassinate; :believe, ~believe, ~think; "
     ":regard, ~regard, ~view, ~deem; :battle, ~battle, ~fight, ~combat; "
     ":destroy, ~destroy, ~demolish; remember, recall; :gathering, ~meeting, ~gathering; "
     ":contest, ~competition, ~contest; :prize, ~prize, ~award; :ship, ~ship, ~vessel; "
     ":forest, ~forest, ~woods, ~woodland; :stream, ~stream, ~creek, ~brook; "
     ":grave, ~grave, ~tomb; cemetery, graveyard; :route, ~route, ~itinerary; "
     ":tale, ~story, ~tale; :writer, ~writer, ~author; :army, ~army, ~troops; "
     ":coach, ~coach, ~trainer; :host, ~host, ~presenter; sailor, seaman; "
     ":victim, ~victim, ~casualty; :sequence, ~sequence, ~succession; "
     ":magazine, ~magazine, ~journal; :present day, ~modern, ~contemporary; "
     ":main, ~primary, ~principal, ~major; :lengthy, ~long, ~lengthy; "
     "terrible, horrible, awful, dreadful; fatal, deadly, lethal; adjacent, adjoining, "
     "neighboring, neighbouring; :final, ~last, ~final; :former, ~former, ~previous, ~earlier; "
     ":original, ~original, ~initial; similar, comparable; :different, ~different, ~distinct"},
    {UCM_ROLE_SYNONYM, UCM_INFLECTED, 0,
     "kilometer, kilometre, km; meter, metre; centimeter, centimetre, cm; "
     "millimeter, millimetre; foot, ft; kilogram, kilo, kg; pound, lb, lbs; ounce, oz; "
     "liter, litre; milliliter, millilitre, ml; tablespoon, tbsp; teaspoon, tsp; hour, hr; "
     "percent, %, per cent; celsius, centigrade, degree celsius; fahrenheit, degree fahrenheit; "
     "plus, +; minus, -; multiplied by, *; square root, sqrt; maximum, max; minimum, min"},
    {UCM_ROLE_SYNONYM, UCM_ANYWHERE, 0, ":multiplied by, times"},
    {UCM_ROLE_LIGHT, UCM_INFLECTED, 0,
     "get; take; make; use; go; look; seem; run; find; try; people; thing; someone"},
    {UCM_ROLE_LIGHT, UCM_ANYWHERE, 0, ":eat, eating; :drink, drinking"},
    {UCM_ROLE_AGENT, UCM_ANYWHERE, 0,
     ":write, author/writer of; :invent, inventor of; :discover, discoverer of; "
     ":paint, painter of; :direct, director of; :compose, composer of; :establish, founder of; "
     ":design, designer of; :make, ~creator of; :win, winner of"},
    {UCM_ROLE_SYNONYM, UCM_ANYWHERE, 0, ":establish, founded, founding"},
    {UCM_ROLE_ALIAS, UCM_ANYWHERE, 0,
     "usa, united states, united states of america, the us, u.s, u.s.a; uk, united kingdom, u.k; "
     "nyc, new york city; eu, european union; wwii, ww2, world war ii/2/two, second world war; "
     "wwi, ww1, world war i/1/one, first world war; mount, mt; ai, artificial intelligence; "
     "wifi, wi fi; youtube; paypal; linkedin; tiktok; ebay; chatgpt; phd"},
    {UCM_ROLE_PLATFORM, UCM_ANYWHERE, 0,
     "python; java; javascript, js; typescript; c; c++, cpp; c#; rust; golang; ruby; php; perl; "
     "swift; kotlin; sql; mysql; postgresql, postgres; sqlite; bash; powershell; html; css; "
     "react; node.js, nodejs; pandas; numpy; git; github; docker; kubernetes; vim; excel; "
     "powerpoint; photoshop; linux; ubuntu; debian; windows; macos; mac; macbook; android; ios; "
     "iphone; ipad; chrome; firefox; gmail; outlook; facebook; instagram; whatsapp; nginx; "
     "redis; mongodb; django; vscode, vs code, visual studio code; spotify; netflix"},
    {UCM_ROLE_CASED, UCM_ANYWHERE, 0,
     "turkey; china; polish; apple; chad; jersey; amazon; bill; mark; path; ram; aids; sat; "
     "shell; target; mercury; visa; reading; nice; word"},
    {UCM_ROLE_TITLE, UCM_ANYWHERE, 0,
     "river; county; district; province; region; municipality; family; genus; season; hotel; "
     "station"},
    {UCM_ROLE_MONTH, UCM_ANYWHERE, 0,
     "january, jan; february, feb; march; april; may; june; july; august, aug; september, sept; "
     "october, oct; november, nov; december, dec"},
    {UCM_ROLE_SLIGHT, UCM_ANYWHERE, 0,
     "it; its; as; that; this; these; there; then; located, situated; together; both; own"},
    {UCM_ROLE_CONTAINER, UCM_INFLECTED, 0,
     "glass; cup; bottle; box; bag; bowl; jar; pot; tank; basket; barrel; case; plate; spoon; "
     "pack"},
    {UCM_ROLE_CATEGORY, UCM_INFLECTED, 0,
     ":town, ~city, ~town; country, nation; planet; animal; element; food"},
    {0},
};
