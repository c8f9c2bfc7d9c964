"""Live audio: a chain between a microphone and a speaker or a virtual microphone."""
