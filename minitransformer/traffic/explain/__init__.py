"""Why a log's requests missed the cache, and what mending that would save.

The usage that the provider reported is the truth. A replay under its rules only explains it.

envelopes    finds the request and the response in each kind of log
log          makes requests of them, and `bills` prices those
sizes        says where each block falls among the reported tokens
replay       runs the requests under the rules, as they were or after a fix
history      finds the earlier request most like each, and `differences` how the two differ
retrieval    sets aside what they share only by chance
causes/      each cause: how it is found, what is said of it, and its fix, made of `edits`
report       prices each fix, `changes` shows it, and `text` prints it all
"""
