from dateutil.parser import parse

print(parse("3 March 2001").date())
