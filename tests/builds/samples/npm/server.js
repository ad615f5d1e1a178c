console.log(require('sample-greet')(process.env.NODE_ENV));
