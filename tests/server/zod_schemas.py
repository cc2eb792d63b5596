"""The JSON schemas that zod emits for the same few objects, by name.

ZOD_3 is from zod 3.25.76 with zod-to-json-schema 3.25.2, and ZOD_4 from `z.toJSONSchema` of 4.6.7.
"""

ZOD_3 = {
    "weather": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city's name"},
            "unit": {"type": "string", "enum": ["celsius", "fahrenheit"], "default": "celsius"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
        },
        "required": ["city"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "add": {
        "type": "object",
        "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
        "required": ["a", "b"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "nothing": {
        "type": "object",
        "properties": {},
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "nullable": {
        "type": "object",
        "properties": {
            "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
            "any_note": {"type": ["string", "null"]},
            "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            "either": {"type": ["string", "number"]},
        },
        "required": ["note", "any_note", "either"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "tagged": {
        "type": "object",
        "properties": {
            "shape": {
                "anyOf": [
                    {
                        "type": "object",
                        "properties": {
                            "kind": {"type": "string", "const": "circle"},
                            "radius": {"type": "number", "exclusiveMinimum": 0},
                        },
                        "required": ["kind", "radius"],
                        "additionalProperties": False,
                    },
                    {
                        "type": "object",
                        "properties": {
                            "kind": {"type": "string", "const": "square"},
                            "side": {"type": "number", "multipleOf": 0.5},
                        },
                        "required": ["kind", "side"],
                        "additionalProperties": False,
                    },
                ]
            }
        },
        "required": ["shape"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "record": {
        "type": "object",
        "properties": {
            "scores": {"type": "object", "additionalProperties": {"type": "boolean"}},
            "flags": {
                "type": "object",
                "additionalProperties": {"type": "boolean"},
                "propertyNames": {"enum": ["read", "write"]},
            },
        },
        "required": ["scores", "flags"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "tuple": {
        "type": "object",
        "properties": {
            "pair": {
                "type": "array",
                "minItems": 2,
                "maxItems": 2,
                "items": [{"type": "string", "maxLength": 3}, {"type": "boolean"}],
            },
            "rest": {
                "type": "array",
                "minItems": 1,
                "items": [{"type": "boolean"}],
                "additionalItems": {"type": "null"},
            },
        },
        "required": ["pair", "rest"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "formats": {
        "type": "object",
        "properties": {
            "id": {"type": "string", "format": "uuid"},
            "at": {"type": "string", "format": "date-time"},
            "day": {"type": "string", "format": "date"},
            "link": {"type": "string", "format": "uri"},
            "ip": {"type": "string", "format": "ipv4"},
        },
        "required": ["id", "at", "day", "link", "ip"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "email": {
        "type": "object",
        "properties": {"to": {"type": "string", "format": "email"}},
        "required": ["to"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "patterns": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
            "path": {
                "type": "string",
                "allOf": [{"pattern": "^\\/tmp\\/"}, {"pattern": "\\.txt$"}],
                "maxLength": 12,
            },
        },
        "required": ["code", "path"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "reused": {
        "type": "object",
        "properties": {
            "from": {
                "type": "object",
                "properties": {
                    "x": {"type": "integer", "minimum": 0, "maximum": 9},
                    "y": {"type": "integer", "minimum": 0, "maximum": 9},
                },
                "required": ["x", "y"],
                "additionalProperties": False,
            },
            "to": {"$ref": "#/properties/from"},
        },
        "required": ["from", "to"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "recursive": {
        "type": "object",
        "properties": {
            "root": {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "maxLength": 4},
                    "children": {
                        "type": "array",
                        "items": {"$ref": "#/properties/root"},
                        "maxItems": 1,
                    },
                },
                "required": ["name", "children"],
                "additionalProperties": False,
            }
        },
        "required": ["root"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
    "loose": {
        "type": "object",
        "properties": {
            "data": {},
            "more": {
                "type": "object",
                "properties": {"a": {"type": "boolean"}},
                "required": ["a"],
                "additionalProperties": True,
            },
            "both": {
                "allOf": [
                    {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]},
                    {"type": "object", "properties": {"b": {"type": "null"}}, "required": ["b"]},
                ]
            },
        },
        "required": ["more", "both"],
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
}

ZOD_4 = {
    "weather": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city's name"},
            "unit": {"default": "celsius", "type": "string", "enum": ["celsius", "fahrenheit"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
        },
        "required": ["city", "unit"],
        "additionalProperties": False,
    },
    "add": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
    "nothing": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {},
        "additionalProperties": False,
    },
    "nullable": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
            "any_note": {"type": ["string", "null"]},
            "count": {
                "anyOf": [
                    {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
                    {"type": "null"},
                ]
            },
            "either": {"type": ["string", "number"]},
        },
        "required": ["note", "any_note", "either"],
        "additionalProperties": False,
    },
    "tagged": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "shape": {
                "oneOf": [
                    {
                        "type": "object",
                        "properties": {
                            "kind": {"type": "string", "const": "circle"},
                            "radius": {"type": "number", "exclusiveMinimum": 0},
                        },
                        "required": ["kind", "radius"],
                        "additionalProperties": False,
                    },
                    {
                        "type": "object",
                        "properties": {
                            "kind": {"type": "string", "const": "square"},
                            "side": {"type": "number", "multipleOf": 0.5},
                        },
                        "required": ["kind", "side"],
                        "additionalProperties": False,
                    },
                ]
            }
        },
        "required": ["shape"],
        "additionalProperties": False,
    },
    "record": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "scores": {
                "type": "object",
                "propertyNames": {"type": "string"},
                "additionalProperties": {"type": "boolean"},
            },
            "flags": {
                "type": "object",
                "propertyNames": {"type": "string", "enum": ["read", "write"]},
                "additionalProperties": {"type": "boolean"},
                "required": ["read", "write"],
            },
        },
        "required": ["scores", "flags"],
        "additionalProperties": False,
    },
    "tuple": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "pair": {
                "type": "array",
                "prefixItems": [{"type": "string", "maxLength": 3}, {"type": "boolean"}],
                "items": False,
                "minItems": 2,
                "maxItems": 2,
            },
            "rest": {
                "type": "array",
                "prefixItems": [{"type": "boolean"}],
                "items": {"type": "null"},
                "minItems": 1,
            },
        },
        "required": ["pair", "rest"],
        "additionalProperties": False,
    },
    "formats": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "id": {
                "type": "string",
                "format": "uuid",
                "pattern": (
                    "^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}-[89abAB]"
                    "[0-9a-fA-F]{3}-[0-9a-fA-F]{12}|00000000-0000-0000-0000-00000"
                    "0000000|ffffffff-ffff-ffff-ffff-ffffffffffff)$"
                ),
            },
            "at": {
                "type": "string",
                "format": "date-time",
                "pattern": (
                    "^(?:(?:\\d\\d[2468][048]|\\d\\d[13579][26]|\\d\\d0[48]|[02468][048"
                    "]00|[13579][26]00)-02-29|\\d{4}-(?:(?:0[13578]|1[02])-(?:0[1-"
                    "9]|[12]\\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\\d|30)|(?:02)-("
                    "?:0[1-9]|1\\d|2[0-8])))T(?:(?:[01]\\d|2[0-3]):[0-5]\\d:[0-5]\\d("
                    "?:\\.\\d+)?(?:Z))$"
                ),
            },
            "day": {
                "type": "string",
                "format": "date",
                "pattern": (
                    "^(?:(?:\\d\\d[2468][048]|\\d\\d[13579][26]|\\d\\d0[48]|[02468][048"
                    "]00|[13579][26]00)-02-29|\\d{4}-(?:(?:0[13578]|1[02])-(?:0[1-"
                    "9]|[12]\\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\\d|30)|(?:02)-("
                    "?:0[1-9]|1\\d|2[0-8])))$"
                ),
            },
            "link": {"type": "string", "format": "uri"},
            "ip": {
                "type": "string",
                "format": "ipv4",
                "pattern": (
                    "^(?:(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9][0-9]|[0-9])\\.){"
                    "3}(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9][0-9]|[0-9])$"
                ),
            },
        },
        "required": ["id", "at", "day", "link", "ip"],
        "additionalProperties": False,
    },
    "email": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "to": {
                "type": "string",
                "format": "email",
                "pattern": (
                    "^(?:[A-Za-z0-9_'+\\-]+\\.)*[A-Za-z0-9_'+\\-]*[A-Za-z0-9_+-]@(?:"
                    "[A-Za-z0-9][A-Za-z0-9\\-]*\\.)+[A-Za-z]{2,}$"
                ),
            }
        },
        "required": ["to"],
        "additionalProperties": False,
    },
    "patterns": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
            "path": {
                "type": "string",
                "maxLength": 12,
                "format": "ends_with",
                "allOf": [{"pattern": "^\\/tmp\\/.*"}, {"pattern": ".*\\.txt$"}],
            },
        },
        "required": ["code", "path"],
        "additionalProperties": False,
    },
    "reused": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "from": {
                "type": "object",
                "properties": {
                    "x": {"type": "integer", "minimum": 0, "maximum": 9},
                    "y": {"type": "integer", "minimum": 0, "maximum": 9},
                },
                "required": ["x", "y"],
                "additionalProperties": False,
            },
            "to": {
                "type": "object",
                "properties": {
                    "x": {"type": "integer", "minimum": 0, "maximum": 9},
                    "y": {"type": "integer", "minimum": 0, "maximum": 9},
                },
                "required": ["x", "y"],
                "additionalProperties": False,
            },
        },
        "required": ["from", "to"],
        "additionalProperties": False,
    },
    "recursive": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {"root": {"$ref": "#/$defs/__schema0"}},
        "required": ["root"],
        "additionalProperties": False,
        "$defs": {
            "__schema0": {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "maxLength": 4},
                    "children": {
                        "maxItems": 1,
                        "type": "array",
                        "items": {"$ref": "#/$defs/__schema0"},
                    },
                },
                "required": ["name", "children"],
                "additionalProperties": False,
            }
        },
    },
    "loose": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "data": {},
            "more": {
                "type": "object",
                "properties": {"a": {"type": "boolean"}},
                "required": ["a"],
                "additionalProperties": {},
            },
            "both": {
                "type": "object",
                "properties": {"a": {"type": "boolean"}, "b": {"type": "null"}},
                "required": ["a", "b"],
                "additionalProperties": False,
            },
        },
        "required": ["data", "more", "both"],
        "additionalProperties": False,
    },
}
